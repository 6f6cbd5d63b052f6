"""The fields of an index's items: columns of flat arrays in ID order, and the changes made to them since."""
