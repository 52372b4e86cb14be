"""Importing this gives a child process the simulated GPU of its parent. The fork server of the ranks does so."""

import os

from tests.simulated_gpu.installation import COUNT_VARIABLE, NAME_VARIABLE, install

install(os.environ[NAME_VARIABLE], int(os.environ[COUNT_VARIABLE]))
