"""Sets up OpenSSH's `sshd -i`, which serves one connection on its standard streams, for a job.

The server runs under the job's account, opens no port, and accepts only the key that came through
the tunnel. sshd builds each session's environment afresh, so a forced command puts the job's back.
"""

import os
import pwd
import shlex
import shutil
import subprocess
from collections.abc import Mapping

from gpudeck_agent.supervisor.plan import SHELL_COMMAND, Plan

_SYSTEM_PATH = "/usr/sbin:/usr/local/sbin:/sbin:/usr/bin:/bin"
_SFTP_PATH = "/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec/ssh:/usr/libexec"
_NO_LOGIN_SHELLS = ("nologin", "false")
# sshd sets these for the session, and the job's would describe the submitter's.
_SESSION_VARIABLES = ("TERM", "SSH_")

_CONFIG = """\
HostKey "{folder}/host_key"
AuthorizedKeysFile "{folder}/authorized_keys"
AuthenticationMethods publickey
ForceCommand exec /bin/sh {enter}
Subsystem sftp {sftp}
AllowTcpForwarding local
PermitOpen localhost:* 127.0.0.1:* [::1]:*
PermitUserRC no
PrintMotd no
PidFile none
StrictModes no
LogLevel ERROR
"""
# The SFTP server is the host's. A container has the job's folders under the same paths.
_ENTER = """\
{exports}
cd {cwd} || exit
case $SSH_ORIGINAL_COMMAND in
{sftp}|{sftp}" ") exec {sftp} ;;
"") set -- {shell} ;;
*) set -- {shell} -c "$SSH_ORIGINAL_COMMAND" ;;
esac
if [ -t 0 ]; then exec {on_terminal} "$@"; else exec {on_pipes} "$@"; fi
"""


class NoSshd(Exception):
    """This host cannot serve ssh for the job. The text is a sentence with the fix."""


def check_sshd() -> str:
    """Return the login name that sshd would accept. Raises NoSshd if sshd cannot serve."""
    _find("sshd")
    try:
        account = pwd.getpwuid(os.getuid())
    except KeyError:
        raise NoSshd(f"The job's user id {os.getuid()} has no account, which sshd needs.") from None
    if os.path.basename(account.pw_shell) in _NO_LOGIN_SHELLS:
        raise NoSshd(
            f"The job runs as {account.pw_name}, whose shell is {account.pw_shell}, so sshd "
            "cannot run commands; give that account a shell, or use `gpudeck exec`."
        )
    return account.pw_name


def prepare_sshd(plan: Plan, env: Mapping[str, str], public_key: str, folder: str) -> list[str]:
    """Write a server's files into a private folder, and return its command. Raises NoSshd."""
    keygen = [_find("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", f"{folder}/host_key"]
    made = subprocess.run(keygen, stdin=subprocess.DEVNULL, capture_output=True)
    if made.returncode:
        raise NoSshd(f"ssh-keygen failed on the job's host: {os.fsdecode(made.stderr).strip()}")
    sftp = shutil.which("sftp-server", path=_SFTP_PATH) or "sftp-server"
    exports = (
        f"command export {name}={shlex.quote(value)} 2>/dev/null"  # a name may be read-only
        for name, value in env.items()
        if name.isascii() and name.isidentifier() and not name.startswith(_SESSION_VARIABLES)
    )
    files = {
        "authorized_keys": f"{public_key}\n",
        "config": _CONFIG.format(folder=folder, enter=shlex.quote(f"{folder}/enter"), sftp=sftp),
        "enter": _ENTER.format(
            exports="\n".join(exports),
            cwd=shlex.quote(plan.cwd),
            sftp=sftp,
            shell=shlex.join(SHELL_COMMAND),
            on_terminal=shlex.join(plan.exec_prefix(["TERM"], tty=True)),
            on_pipes=shlex.join(plan.exec_prefix([], tty=False)),
        ),
    }
    for name, text in files.items():
        with open(f"{folder}/{name}", "wb") as file:
            file.write(os.fsencode(text))
    command = [_find("sshd"), "-i", "-e", "-f", f"{folder}/config"]
    if os.getuid() == 0:
        os.makedirs("/run/sshd", 0o755, exist_ok=True)  # root's sshd does not start without it
        command += ["-o", "AllowUsers=root"]  # only root's could log in another account
    return command


def _find(name: str) -> str:
    program = shutil.which(name, path=f"{os.environ.get('PATH', '')}:{_SYSTEM_PATH}")
    if not program:
        raise NoSshd(
            f"The job's host has no {name}; have OpenSSH's server installed there (it need not "
            "run), or use `gpudeck exec`."
        )
    return program
