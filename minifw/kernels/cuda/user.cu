// user: the body of a `minifw.extension.Kernel`. kernels/user.py writes `Args` and `run_body`.
KERNEL(THREADS) { run_body(args); }
