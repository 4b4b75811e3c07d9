import pickle
from pathlib import PurePosixPath

from pyarrow.fs import LocalFileSystem

from envs.support.storage import StorePath


def test_store_path_without_uri_keeps_its_filesystem_after_pickling():
    path = StorePath("mock", LocalFileSystem(), PurePosixPath("run"))
    assert pickle.loads(pickle.dumps(path)) == path
