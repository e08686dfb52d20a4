"""Tables, through Arrow. Imported only where one is read or written."""
