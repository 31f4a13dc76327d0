"""The start-up hook, for an install that is only on PYTHONPATH. Put this folder there too.

Python reads `matex_comm.pth` only in a site folder, but imports `sitecustomize` from any.
"""

import importlib.machinery
import importlib.util
import os
import site
import sys

_HERE = os.path.dirname(os.path.realpath(__file__))

site.addsitedir(os.path.dirname(os.path.dirname(_HERE)))

# This module hides the one that Python or the site may have, so it runs that as well.
_folders = [os.path.realpath(folder) for folder in sys.path]
_later = _folders[_folders.index(_HERE) + 1 :]
if (_spec := importlib.machinery.PathFinder.find_spec(__name__, _later)) and _spec.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
