"""What a fitted function is, whoever fitted it. A form evaluates itself, and proves claims."""
