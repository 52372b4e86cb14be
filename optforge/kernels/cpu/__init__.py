"""Hand-written C++ kernels for a CPU, each beside the Python that builds and calls it. No more are to be added."""
