"""Recipes and studies, as TOML files installed with the package."""
