from corelet_driver_bubblewrap import BubblewrapDriver

from corelet.drivers.testing import DriverConformance


class TestBubblewrap(DriverConformance):
    driver = BubblewrapDriver

    def task_config(self, script):
        return {"command": "/bin/sh", "args": ["-c", script]}
