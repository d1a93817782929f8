"""What a backend must provide, in Python and in C++."""
