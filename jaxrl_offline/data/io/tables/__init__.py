"""Read and write tables through Arrow, which is imported only with this package.

`sources` opens a file or frame, with `delimited`, `json_lines` or `typed`, as the `Source` and `Table` of `table`.
`log` turns that into a buffer: `roles` picks the columns, `cells` and `decisions` convert them, and `ordering` makes
the episodes. `several` does this for a list of tables, and `new_rows` for the rows on which a trained policy acts.
"""
