import os

# All traffic stays on loopback, and ranks that share few cores do not fight over them.
os.environ.update(RINGFOLD_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
