"""Message classes that `ci/protos` generates from `protos/`."""
