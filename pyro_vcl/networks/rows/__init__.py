"""A task's inputs and targets: checking them, holding them and cutting them into batches."""
