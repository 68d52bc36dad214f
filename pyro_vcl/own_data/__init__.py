"""Users' own data: reading it, encoding it, and a model that learns from it in batches."""
