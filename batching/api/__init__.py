"""The HTTP API: routes, wire types and authentication, with a folder for each dialect."""
