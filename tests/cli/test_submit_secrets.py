"""What `rerail submit` leaves out or refuses. Every key here is made up, and put together as the test runs."""

import base64
import json
import random
import string
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.launching import ROOT, in_process
from tests.wording import says


def noise(length, letters=string.ascii_letters + string.digits):
    return "7" + "".join(random.Random(length).choices(letters, k=length - 1))


def pem(label, headers=""):
    return f"-----BEGIN {label}-----\n{headers}{noise(64)}\n{noise(63)}=\n-----END {label}-----\n"


HEX = noise(40, "abcdef0123456789")
SECRETS = {
    "id_rsa": pem("OPENSSH PRIVATE KEY"),
    "notes.txt": "To log in:\n" + pem("RSA PRIVATE KEY", "Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n"),
    "backup.asc": pem("PGP PRIVATE KEY BLOCK", "\n"),
    "putty.ppk": f"PuTTY-User-Key-File-3: ssh-rsa\nPrivate-Lines: 1\n{noise(64)}\n",
    "service-account.json": json.dumps({"type": "service_account", "private_key": pem("PRIVATE KEY")}),
    "prod.env": "# The database\nDB_HOST=db\nDB_PASSWORD=hunter2\n",
    "exports.sh": f"echo hello\nexport WANDB_API_KEY='{HEX}'\n",
    "profile.ini": f"[default]\naws_secret_access_key = {noise(40)}\n",
    "accessKeys.csv": f"Access key ID,Secret access key\nAKIA{noise(16, string.ascii_uppercase)},{noise(40)}\n",
    "cluster.yaml": f"users:\n- user:\n    client-key-data: {noise(80)}\n",
    "kaggle.json": json.dumps({"key": HEX[:32], "username": "ann"}),
    "registry.json": json.dumps({"auths": {"registry": {"auth": noise(24)}}}),
    "netrc": f"machine tracker\n  login ann\n  password {noise(9)}\n",
    "hub.py": f"login('hf_{noise(34)}')\n",
    "tracker.py": f"os.environ['TRACKER_TOKEN'] = '{HEX}'\n",
    "database.py": f"URL = 'postgres://ann:{noise(9)}@db/runs'\n",
}
HARMLESS = {
    "id_rsa.pub": f"ssh-rsa {noise(200)} ann\n",
    "ca.pem": pem("CERTIFICATE") + pem("PUBLIC KEY"),
    "parse.py": "HEAD = '-----BEGIN PRIVATE KEY-----'\npassword = os.environ['PASSWORD']\napi_key = read(path)\n",
    "words.py": "PAD_TOKEN = '<pad>'\nEOS_TOKEN = 'end_of_the_sentence_2'\nsecret = options.secret_of_the_2nd_user\n",
    "sample.env": "PASSWORD=\nAPI_KEY=your-key-here\nHF_TOKEN=${HF_TOKEN}\nPAD_TOKEN=blank\nUSE_SECRET=true\n",
    "scenes.json": json.dumps([{"token": HEX[:32], "sample_token": HEX[:32], "key": HEX[:32], "sha1": HEX}]),
    "peptides.csv": f"AKIA{'LMNPQRST' * 2},0.5\npassword,1\n",
    "credentials.py": "URL = f'postgres://{user}:{password}@db'\nTEST = 'amqp://guest:guest1@localhost'\n",
    "README.md": f"export OPENAI_API_KEY=sk-{'x' * 48}\nhttps://user:password@host/simple\n",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files from the folder `repository/project`, in which the test works."""
    (project := tmp_path / "repository/project").mkdir(parents=True)
    subprocess.run(["git", "init", "--quiet", project.parent], check=True)
    monkeypatch.chdir(project)

    def files(contents):
        for name, content in contents.items():
            (path := project / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

    files({"train.py": ""})
    return files


def submit(*arguments):
    """The names of the packed files, and what was said."""
    done = in_process("submit", "--dry-run", *arguments)
    (code,) = [manifest for manifest in yaml.safe_load_all(done.stdout) if manifest["kind"] == "ConfigMap"]
    return {key.replace("..", "/") for key in (*code["data"], *code.get("binaryData", {}))}, done.stderr


def refusal(*arguments):
    done = in_process("submit", "--dry-run", *arguments, expect=2)
    assert done.stdout == ""
    return done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_git_ignores_is_left_out_and_listed(write, encoding):
    write({name: SECRETS[name] for name in ("id_rsa", "prod.env", "service-account.json")})
    write({".gitignore": "id_rsa\r\n*.env\r\nservice-account.json\r\n".encode(encoding), "kept.txt": ""})
    names, said = submit(".")
    assert names == {"train.py", "kept.txt"}
    assert says(said, "ignored ... : id_rsa, prod.env, service-account.json\n")


def test_the_files_are_those_that_git_would_add(write):
    rules = {
        "../../.gitignore": "*.txt",  # outside the repository
        "../.gitignore": "*.log\n/project/top.txt\nbuild/\nout\n!keep.log\n# note.txt\nbad\\\n[",
        ".gitignore": "data/**\n!data/**/\n!data/*/small.csv\n!build/a.txt\n!out\nspaced.txt  \n",
        "sub/.gitignore": "!b.log\n/only.txt\n",
        "white/.gitignore": "*\n!*/\n!*.py\n",
    }
    names = "a.log keep.log top.txt note.txt spaced.txt build/a.txt out/a.txt out/a.log data/big.csv data/x/small.csv"
    names += " sub/top.txt sub/build sub/a.log sub/b.log sub/only.txt sub/deep/only.txt white/x/a.py white/x/a.txt"
    write(rules | dict.fromkeys(names.split(), ""))
    command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    added = {name for name in subprocess.check_output(command, text=True).split() if not name.endswith(".gitignore")}
    assert (submit(".")[0], len(added)) == (added, 10)


def test_a_project_in_an_ignored_folder_is_packed_under_the_other_rules(write):
    write({"../.gitignore": "project/\n*.env\n", "prod.env": "", "helper.py": ""})
    assert submit(".")[0] == {"train.py", "helper.py"}


@pytest.mark.parametrize("what", [".", "train.py"])
def test_a_link_is_packed_only_if_what_it_leads_to_may_be(write, what):
    script = "import shared, alias\nFILES = 'out.txt', 'shared/b.txt', 'in.txt', 'hidden.txt', 'ignored.txt'"
    write({"train.py": script, ".gitignore": "*.log", ".env": "", "a.log": "", "real/a.py": ""})
    write({"../far.txt": "", "../far/b.txt": "", "../far/b.py": ""})
    links = {"out.txt": "../far.txt", "shared": "../far", "hidden.txt": ".env", "ignored.txt": "a.log"}
    links |= {"in.txt": "real/a.py", "alias": "real", "real/up": "..", "broken": "nowhere", "loop": "loop"}
    for name, target in links.items():
        Path(name).symlink_to(target)
    names, said = submit(what)
    assert names - {"real/a.py"} == {"train.py", "in.txt", "alias/a.py"}
    outside = Path("../far").resolve()
    assert says(said, f"imports shared ... not packed ... {outside}\n")
    assert says(said, f"names out.txt ... not packed ... {outside}.txt\n")
    assert says(said, "hidden.txt ... not packed ... .env ... hidden")
    assert says(said, "ignored.txt ... not packed ... a.log ... line 1")
    assert submit("--include=shared", what)[0] - names == {"shared/b.txt", "shared/b.py"}


@pytest.mark.parametrize("what", [".", "train.py"])
def test_a_file_that_is_needed_and_left_out_is_named_and_can_be_included(write, what):
    write({"train.py": "import nets.small\nopen('./data/rows.csv'), open('../up.txt'), open('.env')"})
    write({"nets/small.py": "from . import local", "nets/local.py": "", "data/rows.csv": "", "a.yaml": ""})
    write({"../.gitignore": "data/\nlocal.py\n*.yaml\ntrain.py", "../up.txt": "", ".env": ""})
    names, said = submit(what, "--config=a.yaml")
    assert names == {"train.py", "nets/small.py"}
    lines = [
        "train.py names .env ... hidden",
        "argument names a.yaml ... line 3 of ../.gitignore",
        "train.py names data/rows.csv ... line 1 of ../.gitignore",
        "nets/small.py imports nets/local.py ... line 2 of ../.gitignore",
        "train.py names ../up.txt ... outside",
        *(["not packed ... : data"] if what == "." else []),
        "--include ... --template ... --secret",
    ]
    assert list(map(says, said.splitlines(), lines)) == [True] * len(lines) == [True] * len(said.splitlines())
    assert submit("--include=data", "--include=nets/local.py", what)[0] - names == {"data/rows.csv", "nets/local.py"}
    assert "--include cannot pack .env: it is hidden" in refusal("--include=.env", what)
    assert "up.txt is not in " in refusal("--include=../up.txt", what)


def test_a_lone_script_says_which_folders_and_odd_names_it_does_not_bring(write):
    write({"train.py": "join('data', 'a.csv'), 'my rows.csv', '.', '/', 'x' * 9, '\\0', '\\ud800'"})
    write({"data/a.csv": "", "my rows.csv": ""})
    folder, odd_name, _ = submit("train.py")[1].splitlines()
    assert says(folder, "names data ... not packed ... folder")
    assert says(odd_name, "names my rows.csv ... not packed ... ConfigMap")


@pytest.mark.parametrize("name", SECRETS)
def test_a_secret_is_refused_in_a_folder_and_beside_a_script_and_is_not_shown(write, name):
    write({"train.py": f"open({name!r})", name: SECRETS[name]})
    for what in (".", "train.py"):
        said = refusal(what)
        assert f"{Path(name).resolve()} holds a" in said
        assert "--secret" in said
        assert not any(part in said for part in ("hunter2", HEX[:9], noise(64)[:9], noise(9)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_is_found_however_windows_saved_it(write, encoding):
    write({name: SECRETS[name].replace("\n", "\r\n").encode(encoding) for name in ("notes.txt", "prod.env")})
    said = refusal(".")
    assert says(said, "notes.txt ... private key on line 2")
    assert says(said, "prod.env ... password ... line 3")


def test_a_secret_is_refused_in_the_script_in_the_requirements_in_binary_and_if_included(write):
    der = bytes.fromhex("302e020100300506032b657004220420") + bytes(range(32))  # Ed25519 in PKCS 8
    write({"hub.py": SECRETS["hub.py"], "needs.txt": f"--index-url https://ann:{noise(9)}@index/simple", "a.bin": der})
    write({".gitignore": "*.bin"})
    assert says(refusal("hub.py"), "hub.py ... access token on line 1")
    assert says(refusal("--requirements=needs.txt", "train.py"), "needs.txt ... URL ... password on line 1")
    assert "a.bin holds a private key" in refusal("--include=a.bin", "train.py")


def test_ordinary_code_and_data_raise_no_alarm(write):
    weights = random.Random(0).randbytes(200_000)
    write(HARMLESS | {"weights.bin": weights, "plot.txt": base64.b64encode(weights)})
    assert submit(".") == ({"train.py", "weights.bin", "plot.txt", *HARMLESS}, "")
    assert "digits.csv" in submit("--folder", ROOT / "examples", ROOT / "examples/digits.py")[0]
