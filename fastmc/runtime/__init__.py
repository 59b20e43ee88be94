"""What all ops share: the op record, plans, the choice of a backend, autograd, registration, timing and comparing."""
