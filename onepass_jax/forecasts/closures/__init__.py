"""What an approximate recursion assumes, samples and checks, where moments alone do not close."""
