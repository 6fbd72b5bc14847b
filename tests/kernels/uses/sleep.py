import minifw


def use(backend, dtype):
    minifw.utils.sleep(0, backend.device)
