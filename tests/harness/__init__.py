"""The pytest plugin that makes plain ``mpiexec -n 4 pytest`` work."""
