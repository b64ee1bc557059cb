"""Services, checks and tokens in Consul. Only an agent that is told of a Consul imports this."""

from corelet.hooks.consul._resources import ConsulResources as ConsulResources
