import trio
from trio.testing import wait_all_tasks_blocked

from corelet.concurrency import Mailbox


async def test_what_was_sent_before_the_close_is_received_in_order(nursery):
    mailbox, received = Mailbox(), []

    async def read():
        while message := await mailbox.receive():
            received.append(message)
        received.append("closed")

    nursery.start_soon(read)
    await wait_all_tasks_blocked()
    assert mailbox.send("a") and mailbox.send("b")
    mailbox.close()
    assert not mailbox.send("c")
    await wait_all_tasks_blocked()
    assert received == ["a", "b", "closed"]


async def test_a_cancelled_reader_loses_no_message(autojump_clock):
    mailbox = Mailbox()
    with trio.move_on_after(1):
        await mailbox.receive()
    mailbox.send("kept")
    with trio.move_on_after(0) as overdue:
        await mailbox.receive()
    assert overdue.cancelled_caught and await mailbox.receive() == "kept"
