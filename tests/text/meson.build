executable('text-driver', 'driver.c', dependencies: text)
