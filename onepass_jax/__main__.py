"""`python -m onepass_jax` is the `onepass` command."""

from onepass_jax.cli.app import main

if __name__ == "__main__":
    main()
