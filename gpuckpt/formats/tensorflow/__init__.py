"""TensorFlow's formats: V1, V2 and frozen graphs."""
