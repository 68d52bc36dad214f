"""Files and image folders, read as tables of cells."""
