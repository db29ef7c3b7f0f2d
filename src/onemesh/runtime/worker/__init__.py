"""The loop that runs commands, and the local halves of ops."""
