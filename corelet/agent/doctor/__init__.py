"""`corelet doctor` and `corelet plugins`, which examine the host."""

from corelet.agent.doctor._checks import Finding, diagnose
from corelet.agent.doctor._plugin_report import PluginRow, report_plugins
