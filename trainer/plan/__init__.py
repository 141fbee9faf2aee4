"""Plan a GPU's memory: describe the model, count by arithmetic, search for the least work, and advise."""
