"""The derivatives that back ends share: the step program, weight gradients, and their rule for JAX."""
