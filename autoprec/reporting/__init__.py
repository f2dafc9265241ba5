"""Results as text, HTML, XML and code. Renders; decides nothing."""
