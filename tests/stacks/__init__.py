"""Other people's stacks, and the example service. `make stacks` installs and runs them."""
