import os
import threading

from corelet.cgroupslib import RunQueueCounter, RunQueueTimes


def waited(ns):
    return RunQueueTimes(wait_ns=ns)


def test_the_total_keeps_what_a_thread_counted_before_it_ended():
    counter = RunQueueCounter()
    assert counter.add({1: waited(5), 2: waited(7)}) == waited(12)
    assert counter.add({1: waited(6)}) == waited(13)
    assert counter.add({}) == waited(13)


def test_a_thread_that_one_listing_missed_is_not_counted_twice():
    counter = RunQueueCounter()
    for reading in {1: waited(5)}, {}, {1: waited(6)}:
        counter.add(reading)
    assert counter.total == waited(6)


def test_an_id_that_is_given_out_again_counts_from_zero():
    counter = RunQueueCounter()
    counter.add({1: waited(50)})
    assert counter.add({1: waited(3)}) == waited(53)


def test_real_threads_are_counted_and_stay_so():
    counter, has_spun, may_end = (
        RunQueueCounter(counts_switches=True),
        *(threading.Event() for _ in range(2)),
    )

    def spin():
        sum(range(1_000_000))
        has_spun.set()
        may_end.wait()

    before = counter.read([os.getpid()])
    (thread := threading.Thread(target=spin)).start()
    has_spun.wait()
    during = counter.read([os.getpid()])
    may_end.set()
    thread.join()
    after = counter.read([os.getpid(), 2**22 + 1])
    assert 0 < before.run_ns < during.run_ns <= after.run_ns
    assert before.timeslices < during.timeslices <= after.timeslices
