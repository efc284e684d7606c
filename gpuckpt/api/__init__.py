"""The public calls. `gpuckpt` itself exports them."""
