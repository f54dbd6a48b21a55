"""The AG-UI protocol. The modules that need the `ag-ui-protocol` library are imported on use."""
