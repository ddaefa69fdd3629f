"""One reader per file format: files in, arrays out, cameras in the convention of `common.geometry.cameras`."""
