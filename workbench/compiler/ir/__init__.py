"""The SSA intermediate representation: tensors, structured regions and phi nodes."""
