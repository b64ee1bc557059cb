"""What every actor is built from, beyond trio itself."""

from corelet.concurrency._backoff import Backoff
from corelet.concurrency._call_queue import CallQueue
from corelet.concurrency._changes import Changes, Conditions, Wakeup
from corelet.concurrency._mailbox import Mailbox
from corelet.concurrency._supervision import keep_running
