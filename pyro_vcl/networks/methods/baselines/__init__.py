"""The methods that VCL is compared with. Each trains a plain network."""
