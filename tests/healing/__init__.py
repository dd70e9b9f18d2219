"""Groups whose members change, and groups that sleep."""
