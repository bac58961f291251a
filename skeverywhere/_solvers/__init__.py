"""Methods that solve a compiled problem."""
