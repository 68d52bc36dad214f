"""Model files, their versions and their migrations. docs/formats.md describes them."""
