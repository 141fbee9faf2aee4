"""Keep the import paths and names of earlier releases working. New code never needs this folder."""
