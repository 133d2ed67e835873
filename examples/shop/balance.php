<?php

// For the merchant: what the gateway holds. The buckets are read from it, never worked out here.

declare(strict_types=1);

require __DIR__ . '/src/load.php';

/** @var array{available_minor: int, pending_clearing_minor: int, reserved_minor: int} $balance */
$balance = readGateway('balance');
echo 'Balance:          ', baht($balance['available_minor'] + $balance['pending_clearing_minor']), "\n";
echo 'Can be withdrawn: ', baht($balance['available_minor']), "\n";
echo 'Being paid out:   ', baht($balance['reserved_minor']), "\n";
