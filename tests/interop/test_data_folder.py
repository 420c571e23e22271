"""The data folder is private, has one user at a time, and is left alone if a later release wrote it."""

import stat

from storage import LITTLE_MEMORY, DataFolder, bulky


def test_folder_is_created_private(new_server):
    server = new_server()
    server.data_dir /= "not/yet/there"
    server.start()
    assert stat.S_IMODE(server.data_dir.stat().st_mode) == 0o700


def test_all_that_is_in_it_is_private(new_broker):
    broker = new_broker(*LITTLE_MEMORY)
    broker.store([broker.queue()], bulky(120))
    broker.end()
    assert [path for path in broker.folder.path.rglob("*") if path.stat().st_mode & 0o077] == []


def test_file_in_the_place_of_the_folder_is_refused(new_server):
    server = new_server()
    server.data_dir /= "file"
    server.data_dir.touch()
    server.check_refusal_to_start(str(server.data_dir), "--data-dir")


def test_folder_is_locked_until_its_broker_ends(new_broker, new_server, ending):
    broker, second = new_broker(), new_server()
    second.data_dir = broker.folder.path
    second.check_refusal_to_start(str(second.data_dir), "in use", "--data-dir")
    status, output = broker.folder.check("--repair")
    assert status > 0 and "in use" in output
    broker.store([broker.queue()], [b"m"])
    broker.end(ending)
    second.start()


def test_newer_format_is_refused_untouched(new_broker, ending):
    broker = new_broker()
    broker.store([broker.queue()], [b"m"])
    broker.end(ending)
    (broker.folder.path / "format").write_text("shardmq data format 999\n")
    before = broker.folder.contents()
    broker.server.check_refusal_to_start("format version 999", "help:")
    status, output = broker.folder.check("--repair")
    assert status > 0 and "format version 999" in output
    assert broker.folder.contents() == before


def test_check_leaves_another_folder_alone(tmp_path):
    status, output = DataFolder(tmp_path).check("--repair")
    assert status > 0 and "not a shardmq data folder" in output
    assert list(tmp_path.iterdir()) == []
