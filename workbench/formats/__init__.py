"""The formats of what users store, and the migrations that open the files of earlier releases."""

#: Version 2 adds `family`. In version 3, a `segment_limit` is set even if it is the default. A
#: config is written in the earliest version that can hold it.
CONFIG_VERSION = 3
TRACE_VERSION = 1
LOG_VERSION = 1
STORE_VERSION = 1
