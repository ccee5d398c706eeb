"""Users and owners in a build. The VM builder has a real Linux's, so it checks what these tests expect."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from images.making import entry, layer

from zeish_kernel.base.progress import quiet
from zeish_kernel.images import accounts
from zeish_kernel.images.build import env_setup, runtime
from zeish_kernel.images.owners.identity import KEEP, Ids
from zeish_kernel.images.tree import Tree
from zeish_kernel.indexes import host

AS_ROOT = """
useradd -m -u 1500 -G staff ada
mkdir /w; cd /w
touch plain twin-1; ln twin-1 twin-2; ln -s plain link
chown ada:staff twin-1; chown -h 7:8 link
install -o ada -g 9 -m 640 plain installed
mkdir -p deep/er; touch deep/er/file; chown -R 11:12 deep; mv deep moved; cp -a moved copied
tar -cf t.tar --owner=21 --group=22 plain; mkdir untarred; tar -xpf t.tar -C untarred
touch static; /bin/busybox chown 31:32 static
touch set-id; chmod 4755 set-id; chown ada set-id
mkdir shared; chown :staff shared; chmod 2775 shared; touch shared/by-root
touch gone; chown ada gone; rm gone; touch same-inode
mkdir -p p/DEBIAN p/opt; echo x > p/opt/packaged; chown 41:42 p/opt/packaged
printf 'Package: p\\nVersion: 1\\nArchitecture: all\\nMaintainer: m\\nDescription: d\\n' > p/DEBIAN/control
dpkg-deb -b p p.deb; dpkg -i p.deb
su ada -c 'cd; touch by-su /w/shared/by-ada; mkdir folder; ln -s x link; mkfifo pipe'
setpriv --reuid 51 --regid 52 --clear-groups touch /tmp/by-setpriv
cp /usr/bin/id root-id; chmod 4755 root-id
"""
OWNERS = {
    "home/ada": (1500, 1500),
    "home/ada/.bashrc": (1500, 1500),
    "w/plain": (0, 0),
    "w/twin-2": (1500, 50),
    "w/same-inode": (0, 0),
    "w/link": (7, 8),
    "w/installed": (1500, 9),
    "w/moved/er/file": (11, 12),
    "w/copied/er/file": (11, 12),
    "w/untarred/plain": (21, 22),
    "w/static": (31, 32),
    "w/shared/by-root": (0, 50),
    "w/shared/by-ada": (1500, 50),
    "opt/packaged": (41, 42),
    "tmp/by-setpriv": (51, 52),
    **{f"home/ada/{name}": (1500, 1500) for name in ("by-su", "folder", "link", "pipe")},
}
AS_ADA = """
id -u; id -G; /w/root-id -u; echo said > /dev/stderr
for try in 'touch /etc/new' 'echo >> /etc/passwd' 'mkdir /new' 'rm -f /w/plain' 'mv /w/plain ~' 'chmod 777 /w/plain' \\
    'chown 0 ~/by-su' 'test -w /usr' 'rm -f /tmp/by-setpriv' 'python -c "import os; os.setuid(0)"'; do
  if sh -c "$try" 2> /dev/null; then echo "allowed: $try"; fi
done
chgrp staff ~/by-su; mkdir -p /home/ada/a/b; rm -f /etc/absent
python - <<'END'
import multiprocessing, os, socket, struct, tempfile, threading
multiprocessing.Lock()
server, client = socket.create_server("/tmp/socket", family=socket.AF_UNIX), socket.socket(socket.AF_UNIX)
client.connect("/tmp/socket")
peer = struct.unpack("3I", server.accept()[0].getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
unnamed = tempfile.TemporaryFile()
owners = os.stat("/tmp/socket").st_uid, os.fstat(unnamed.fileno()).st_uid
threading.Thread(target=lambda: print(os.getuid(), peer[1], *owners)).start()
END
"""


@pytest.mark.usefixtures("each_builder")
def test_owners_hold_however_they_are_set(home, slim, tiny, tmp_path):
    tree = Tree()
    tree.apply(slim)
    (tools := Tree()).apply(tiny)
    tree.put("bin/busybox", tools.get("bin/busybox"))
    with closing(env_setup.open_one(home, tree, host.read(), tmp_path, quiet)) as build_env:

        def printed(script):
            status, output = build_env.attempt(["sh", "-ec", script])
            assert status == 0, output
            return output.split()

        build_env.set_env({**runtime.ENV, "HOME": "/home/ada"})
        printed(AS_ROOT)
        expected = [f"{uid}:{gid}" for uid, gid in OWNERS.values()]
        for stat in ("stat", "busybox stat"):
            assert printed(f"{stat} -c %u:%g {' '.join(OWNERS)}") == expected
        build_env.commit(tmp_path / "layer.tar")
        assert {
            path: (node.uid, node.gid) for path in OWNERS if (node := tree.get(path, follow=False))
        } == OWNERS
        assert tree.get("w/set-id").mode == 0o755
        assert tree.get("w/twin-1") is tree.get("w/twin-2")

        build_env.user = accounts.find(tree, "ada")
        assert printed(AS_ADA) == ["1500", "1500", "50", "0", "said", *["1500"] * 4]
        assert build_env.finish().get("home/ada/by-su").gid == 50


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("", (0, 0, (), "/root")),
        ("ada", (5, 6, (6, 7), "/home/ada")),
        ("5", (5, 6, (6, 7), "/home/ada")),
        ("ada:crew", (5, 7, (7,), "/home/ada")),
        ("9", (9, 0, (), "/")),
        ("9:8", (9, 8, (8,), "/")),
    ],
)
def test_a_user_is_found_as_docker_finds_it(tmp_path, user, expected):
    files = entry("etc/passwd", b"broken\nada:x:5:6::/home/ada:\n"), entry("etc/group", b"crew:x:7:bob,ada\n")
    (tree := Tree()).apply(layer(tmp_path / "layer.tar", *files))
    assert accounts.find(tree, user) == accounts.Account(*expected)


ID = st.sampled_from([0, 1, 2, 3, KEEP])


@given(st.lists(st.lists(ID, min_size=1, max_size=3)))
def test_without_privilege_no_call_gains_an_id(calls):
    ids = Ids(1, 2, 1, 2)
    for args in calls:
        try:
            ids = (Ids.set_one, Ids.set_two, Ids.set_three)[len(args) - 1](ids, False, *args)
        except PermissionError:
            assert not set(args) <= {KEEP, *ids}
        assert set(ids) <= {1, 2}
