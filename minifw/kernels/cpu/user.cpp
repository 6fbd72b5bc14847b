// user: the body of a `minifw.extension.Kernel`. kernels/user.py writes `Args` and `run_body`.
ENTRY(user, Args) { run_body(args); }
