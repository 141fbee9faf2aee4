"""From raw footage to a table of captioned windows. Only prepare.py imports this, so training needs none of it."""
