<?php
// Broadcasts one event with Laravel's own broadcaster. Arguments: phpredis or predis, and a port.

declare(strict_types=1);

require 'Illuminate/Broadcasting/autoload.php';
require 'Illuminate/Redis/autoload.php';
require 'Predis/autoload.php';

use Illuminate\Broadcasting\Broadcasters\RedisBroadcaster;
use Illuminate\Broadcasting\PrivateChannel;
use Illuminate\Redis\RedisManager;

// These releases are older than the PHP that runs them.
error_reporting(E_ALL & ~E_DEPRECATED);

[, $client, $port] = $argv;
$prefix = 'app_';
$redis = new RedisManager(null, $client, [
    'options' => ['prefix' => $prefix],
    'default' => ['host' => '127.0.0.1', 'port' => (int) $port, 'database' => 0],
]);
$broadcaster = new RedisBroadcaster($redis, 'default', $prefix);
$broadcaster->broadcast(['orders', new PrivateChannel('user.7')], 'OrderShipped', ['id' => 42]);
