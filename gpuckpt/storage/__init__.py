"""Files, wherever they lie, and output that appears whole or not at all."""
