"""The command line: parse, call the library, show. Only this package prints or exits."""
