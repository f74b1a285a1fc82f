"""Each profile has the settings that shape its stack's mail flow, and names its stand-ins."""

from tests.lab.stacks.profiles.chatmail import Chatmail
from tests.lab.stacks.profiles.docker_mailserver import DockerMailserver
from tests.lab.stacks.profiles.iredmail import IRedMail
from tests.lab.stacks.profiles.ispconfig import IspConfig
from tests.lab.stacks.profiles.mailcow import Mailcow
from tests.lab.stacks.profiles.mailinabox import MailInABox
from tests.lab.stacks.profiles.mailu import Mailu
from tests.lab.stacks.profiles.modoboa import Modoboa
from tests.lab.stacks.profiles.proxmox import Proxmox
from tests.lab.stacks.profiles.yunohost import YunoHost

PROFILES = {
    "mailinabox": MailInABox,
    "docker-mailserver": DockerMailserver,
    "mailcow": Mailcow,
    "iredmail": IRedMail,
    "mailu": Mailu,
    "modoboa": Modoboa,
    "yunohost": YunoHost,
    "chatmail": Chatmail,
    "proxmox": Proxmox,
    "ispconfig": IspConfig,
}
