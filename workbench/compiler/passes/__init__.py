"""The passes, in the order of `order.py`. Only `schedule` runs after differentiation."""
